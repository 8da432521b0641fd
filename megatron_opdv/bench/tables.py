"""Formats the Markdown tables that benchmarks print, a row at a time as the results come."""


def table_row(*cells: object) -> str:
    """Return one row of a Markdown table."""
    return f"| {' | '.join(map(str, cells))} |"


def table_head(*titles: str) -> str:
    """Return the first two lines of a Markdown table: the titles, and the rule below them."""
    rule = ["---"] * len(titles)
    return f"{table_row(*titles)}\n{table_row(*rule)}"
