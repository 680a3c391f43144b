"""An Inspect task beside its Dockerfile. A scripted model stands in for a real one."""

from typing import Any

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessage, ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash

MODEL = "mockllm/model"


def reply(messages: list[ChatMessage], *_: Any) -> ModelOutput:
    if messages[-1].role == "tool":
        said = ModelOutput.from_content(MODEL, messages[-1].text)
    else:
        said = ModelOutput.for_tool_call(MODEL, "bash", {"command": "wc -l numbers"})
    # Otherwise it would download a tokenizer to count with.
    said.usage = ModelUsage()
    return said


@task
def count(samples: int = 2) -> Task:
    return Task(
        [Sample("How many numbers are there?", target="100 numbers") for _ in range(samples)],
        solver=[use_tools(bash()), generate()],
        scorer=includes(),
        model=get_model(MODEL, custom_outputs=reply),
        sandbox="docker",
    )
