"""The official Python SDK, as a server (`serve PORT`) or a client (`call URL`)."""

import asyncio
import sys

from mcp import Client
from mcp.server.mcpserver import MCPServer


def serve(port):
    server = MCPServer("peer")

    @server.tool()
    def measure(text: str) -> str:
        return str(len(text))

    server.run("streamable-http", host="127.0.0.1", port=int(port))


async def call(url):
    async with Client(url) as client:
        for size in (5, 200_000, 5):
            result = await client.call_tool("measure", {"text": "x" * size})
            print("error" if result.is_error else "ok", result.content[0].text)
        print("tools", *(tool.name for tool in (await client.list_tools()).tools))


if sys.argv[1] == "serve":
    serve(sys.argv[2])
else:
    asyncio.run(call(sys.argv[2]))
