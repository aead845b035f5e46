"""What a search changed, why that is equal, and what it gained."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Change:
    """Another program, or other settings, for nodes of one shape."""

    nodes: tuple[str, ...]
    before: str
    after: str
    why_equal: str
    speedup_alone: float


@dataclass(frozen=True)
class Trial:
    """Changes timed in the whole model, against the best model before them."""

    changes: tuple[Change, ...]
    error: float  # against the outputs before the search
    speedup: float
    noise: float
    is_kept: bool

    @property
    def is_undecided(self) -> bool:
        """Whether it was ahead, but within the noise."""
        return 1 < self.speedup <= 1 + self.noise


@dataclass
class Report:
    device: str
    threads: int
    trials: list[Trial] = field(default_factory=list)
    problems: int = 0
    problems_searched: int = 0
    problems_with_free_sizes: int = 0
    skipped: dict[str, list[str]] = field(default_factory=dict)  # nodes, by reason
    candidates: int = 0
    seconds: float = 0
    speedup: float = 1  # of the result over the original
    undone_at: float | None = None  # the last timing's speed-up, if it put the original back
    ending: str = "finished"  # or "out of time", or "interrupted"

    @property
    def changes(self) -> list[Change]:
        """Those that the result has."""
        kept = (trial for trial in self.trials if trial.is_kept and self.undone_at is None)
        return [change for trial in kept for change in trial.changes]

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def lines(self) -> list[str]:
        lines = []
        for why, nodes in self.skipped.items():
            lines += [f"Skipped, because {why}:", *(f"  {node}" for node in nodes)]
        for trial in self.trials:
            lines.append(
                f"{'Kept' if trial.is_kept else 'Dropped'}: {trial.speedup:.2f}× in the model "
                f"(noise {trial.noise:.0%}), relative error {trial.error:.0e}"
            )
            for change in trial.changes:
                more = f" and {len(change.nodes) - 1} more" * (len(change.nodes) > 1)
                lines += [
                    f"  {change.nodes[0]}{more}: {change.speedup_alone:.2f}× alone",
                    f"    was    {change.before}",
                    f"    now    {change.after}",
                    f"    equal  {change.why_equal}",
                ]
        if self.undone_at is not None:
            lines.append(
                f"Undone: the last timing gave {self.undone_at:.2f}× for all that was kept"
            )
        if self.problems_with_free_sizes:
            lines.append(
                f"Only tuned, for their free sizes: {self.problems_with_free_sizes} problems"
            )
        gain = f"{self.speedup:.2f}× faster" if self.changes else "Nothing was faster"
        lines.append(
            f"{gain}: {self.candidates} candidates for {self.problems_searched} of {self.problems} "
            f"problems in {self.seconds:.0f} s ({self.ending})"
        )
        return lines
