"""A LangChain deep agent in a sandbox. A scripted model stands in for a real one."""

from typing import Any

from deepagents import create_deep_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from sandboxer import Sandbox
from sandboxer.deepagents import SandboxerBackend


class Scripted(GenericFakeChatModel):
    def bind_tools(self, *_: Any, **__: Any) -> "Scripted":
        return self


def run(*commands: str) -> AIMessage:
    calls = [
        {"name": "execute", "args": {"command": it}, "id": f"call{len(it)}"} for it in commands
    ]
    return AIMessage("", tool_calls=calls)


# Two tools at once. The second prints too much for a model, so that goes to a file.
turns = [
    run("sleep 0.1; seq 100 >numbers", "seq 200000"),
    run("wc -l numbers; grep -c 000$ /tmp/large_tool_results/*"),
    AIMessage("There are 100."),
]
with Sandbox.create() as sandbox:
    agent = create_deep_agent(Scripted(messages=iter(turns)), backend=SandboxerBackend(sandbox))
    state = agent.invoke({"messages": [{"role": "user", "content": "Count."}]})
    print(state["messages"][-2].content)
