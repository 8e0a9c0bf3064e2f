"""How a job tells its caller what it is doing."""


class Reporter:
    """Says nothing. Subclass it to show messages and progress."""

    def message(self, text: str) -> None:
        pass

    def progress(self, activity: str, done: int, total: int) -> None:
        pass

    def count(self, activity: str, done: int) -> None:
        """Progress of work whose total is not known."""


def format_bytes(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
