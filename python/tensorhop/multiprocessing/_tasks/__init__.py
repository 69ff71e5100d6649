"""The one engine behind `Pool` and `ProcessPoolExecutor`: tasks as calls to a service."""
