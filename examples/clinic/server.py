"""The clinic's diary, as an MCP server. It keeps its made-up bookings in memory.

python examples/clinic/server.py
CLINIC_URL=http://127.0.0.1:8200/mcp antiphon serve --agents examples/clinic --llm-url ...
"""

import argparse

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

diary = MCPServer("diary", log_level="WARNING")
bookings = {"1234": "Tuesday at 10:30", "5678": "Friday at 14:00"}
free = ["Monday at 9:00", "Wednesday at 11:15", "Thursday at 16:00"]


def time_of(booking_number: str) -> str:
    if booking_number not in bookings:
        raise ToolError("There is no booking with that number.")
    return bookings[booking_number]


@diary.tool()
async def find_appointment(booking_number: str) -> str:
    """When an appointment is. The booking number has four digits."""
    return f"The appointment is on {time_of(booking_number)}."


@diary.tool()
async def list_free_times() -> str:
    """The times to which an appointment can be moved."""
    return ", ".join(free)


@diary.tool()
async def move_appointment(booking_number: str, time: str) -> str:
    """Move an appointment to one of the free times, once the caller has agreed to it."""
    old_time = time_of(booking_number)
    if time not in free:
        raise ToolError(f"That time is not free. These are: {', '.join(free)}.")
    free[free.index(time)], bookings[booking_number] = old_time, time
    return f"The appointment is now on {time}."


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="The clinic's diary, as an MCP server.")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8200)
    args = parser.parse_args()
    diary.run("streamable-http", host=args.host, port=args.port)
