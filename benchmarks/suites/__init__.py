"""Each module here is a suite, found by its name. It has ``run(plan: Plan, report: Report) -> None``."""
