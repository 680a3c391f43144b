import pytest
from swerex import exceptions
from swerex.runtime import abstract as rex

from sandboxer.swerex import DeploymentConfig

MUST_PASS = 3


@pytest.fixture
async def runtime(image):
    deployment = DeploymentConfig(image=image).get_deployment()
    await deployment.start()
    assert await deployment.is_alive()
    await deployment.runtime.write_file(rex.WriteFileRequest(path="/new/rc", content="export A=1"))
    await deployment.runtime.create_session(
        rex.CreateBashSessionRequest(startup_source=["/new/rc"])
    )
    yield deployment.runtime
    await deployment.runtime.close()
    await deployment.stop()


async def run(runtime, command, **more):
    return await runtime.run_in_session(rex.BashAction(command=command, **more))


async def test_a_session_outlasts_each_kind_of_failure(runtime):
    for command, error in [
        ("cd /new; false", exceptions.NonZeroExitCodeError),
        ("A=2\nif", exceptions.BashIncorrectSyntaxError),
        ("sleep 60; A=3", exceptions.CommandTimeoutError),
    ]:
        with pytest.raises(error):
            await run(runtime, command, timeout=1)
    await runtime.run_in_session(rex.BashInterruptAction())
    said = await run(runtime, "echo $A $PWD >&2; (exit 4)", check="silent")
    assert (said.output, said.exit_code) == ("1 /new\n", 4)
    with pytest.raises(exceptions.SessionExistsError):
        await runtime.create_session(rex.CreateBashSessionRequest())
    with pytest.raises(exceptions.SessionDoesNotExistError):
        await run(runtime, "true", session="other")


async def test_an_interactive_program_has_the_sessions_folder_and_variables(runtime):
    typed = {"is_interactive_command": True, "expect": [">>> "], "timeout": 20}
    await run(runtime, "cd /new")
    assert (await run(runtime, "python3 -q", **typed)).expect_string == ">>> "
    said = await run(runtime, "import os; print(os.getcwd(), os.environ['A'])", **typed)
    assert said.output == "/new 1"
    await run(runtime, "quit()", is_interactive_quit=True, timeout=20)
    assert (await run(runtime, "echo back")).output == "back\n"


async def test_commands_and_files_need_no_session(runtime, tmp_path):
    (tmp_path / "text").write_bytes(b"\xe4\r\n")
    await runtime.upload(rex.UploadRequest(source_path=str(tmp_path), target_path="/tools"))
    read = await runtime.read_file(rex.ReadFileRequest(path="/tools/text", encoding="latin-1"))
    assert read.content == "ä\n"
    done = await runtime.execute(rex.Command(command="ls; exit 2", shell=True, cwd="/tools"))
    assert (done.stdout, done.exit_code) == ("text\n", 2)
    with pytest.raises(exceptions.CommandTimeoutError):
        await runtime.execute(rex.Command(command=["sleep", "60"], timeout=0.1))
