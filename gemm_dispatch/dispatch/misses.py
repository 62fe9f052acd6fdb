from gemm_dispatch.problem import Problem


def record_miss(problem: Problem) -> None:
    """Notes a problem that no table has, if the user asked for that."""
