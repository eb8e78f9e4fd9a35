"""An agent whose MCP tool returns a picture: python mcp_agent.py URL."""

import asyncio
import sys
from pathlib import Path

import agents
from agents.mcp import MCPServerStdio
from openai import AsyncOpenAI

agents.set_tracing_disabled(True)
client = AsyncOpenAI(base_url=f"{sys.argv[1]}/v1", api_key="none")
agents.set_default_openai_client(client, use_for_tracing=False)


async def main():
    camera = {"command": sys.executable, "args": [str(Path(__file__).with_name("camera.py"))]}
    async with MCPServerStdio(camera, client_session_timeout_seconds=60) as server:
        greedy = agents.ModelSettings(temperature=0)
        agent = agents.Agent("a", model="local", mcp_servers=[server], model_settings=greedy)
        result = await agents.Runner.run(agent, "Take a photo, and tell me what is in the garage.")
    print(result.final_output)


asyncio.run(main())
