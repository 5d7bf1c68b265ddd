from typing import Any


async def serve_control(folder: Any, trees: Any, stop: Any, task_status: Any) -> None:
    task_status.started()
