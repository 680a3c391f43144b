"""A SWE-ReX session in an image."""

import asyncio

from swerex.runtime.abstract import BashAction, CreateBashSessionRequest

from sandboxer.swerex import Deployment


async def main() -> None:
    deployment = Deployment(image="python:3.13")
    await deployment.start()
    try:
        await deployment.runtime.create_session(CreateBashSessionRequest())
        for command in ("mkdir /app && cd /app && seq 100 >numbers", "wc -l numbers"):
            observation = await deployment.runtime.run_in_session(BashAction(command=command))
            print(observation.output, end="")
    finally:
        await deployment.stop()


asyncio.run(main())
