"""Each module is one kernel: its `Arguments`, its `count_tasks` and its `run_task`."""
