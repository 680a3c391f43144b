"""An agent of the OpenAI Agents SDK in an image. A scripted model stands in for a real one."""

from agents import RunConfig, Runner, ToolCallOutputItem
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from agents.testing import ScriptedModel, assistant_message, function_call

from sandboxer.openai_agents import SandboxClient, SandboxClientOptions

count = function_call("exec_command", {"cmd": "wc -l numbers"}, call_id="count")
agent = SandboxAgent(
    name="counter",
    model=ScriptedModel([[count], [assistant_message("There are 100.")]]),
    default_manifest=Manifest(entries={"numbers": File(content=b"7\n" * 100)}),
    capabilities=[Shell()],
)
sandbox = SandboxRunConfig(
    client=SandboxClient(), options=SandboxClientOptions(image="python:3.13")
)
config = RunConfig(sandbox=sandbox, tracing_disabled=True)
for item in Runner.run_sync(agent, "How many numbers are there?", run_config=config).new_items:
    if isinstance(item, ToolCallOutputItem):
        print(item.output)
