"""The line profiler's Python side: which code to follow, the hooks, and the reports.

Nothing here imports a framework before the profiled program has.
"""
