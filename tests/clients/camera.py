"""An MCP server whose one tool returns words and a picture."""

import io

from mcp.server.mcpserver import Image, MCPServer
from PIL import Image as Pillow

server = MCPServer("camera")


@server.tool(structured_output=False)
def take_photo() -> list:
    """Takes a photo of the garage, and says what is in it."""
    png = io.BytesIO()
    Pillow.new("RGB", (64, 64), "red").save(png, "PNG")
    return ["The photo shows a red bicycle.", Image(data=png.getvalue(), format="png")]


server.run()
