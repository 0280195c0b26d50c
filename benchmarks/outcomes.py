"""A benchmark gives a row of figures for each program. A row that has "error" is a failure."""


def attempt(measure, *arguments):
    """Turns an exception into a row, so that one failure does not hide the other programs."""
    try:
        return measure(*arguments)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"[:500]}


def tally(rows):
    return f"{sum('error' not in row for row in rows)}/{len(rows)} right"
