"""`make picture`: draws the README's picture from the figures in docs/performance.md."""

import re

from matplotlib.figure import Figure

from scripts.reference import DOCS

CARD = "simulated 24 GB card"
# Each bar's label, with the row of docs/performance.md and the cell in it that has its figure.
BARS = {
    "Start from a slow volume (simulated)": ("The slow volume", 3),
    "Questions on shared documents (CPU)": ("3 documents, 8 questions each, 4 tokens out", 1),
    f"Many short rows ({CARD})": ("128 short rows", 1),
    f"Long answers ({CARD})": ("Answers that outgrow it", 1),
    f"Long histories ({CARD})": ("Ten long histories", 1),
    f"Half-busy chat ({CARD})": ("Half-busy chat", 1),
    f"Very long prompts ({CARD})": ("Prompts that overfill the card", 1),
    "Short unrelated prompts (CPU)": ("16 short unrelated prompts", 1),
    "Start from a local disk": ("A local disk", 3),
}


def ratios() -> dict[str, float]:
    lines = (DOCS / "performance.md").read_text(encoding="utf-8").splitlines()
    rows = [re.split(r"\s*\|\s*", line.strip("| ")) for line in lines if line.startswith("|")]
    cells = {row[0]: row for row in rows}
    return {label: float(cells[row][cell].split()[0]) for label, (row, cell) in BARS.items()}


def draw() -> None:
    shown = ratios()
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in shown.values()]
    axes.bar_label(axes.barh(list(shown), list(shown.values()), color=colours), fmt="%.2f", padding=8)
    axes.axvline(1, color="0.3", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("Speed over bare llama.cpp 12651 (below 1, Stoker is slower)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "headline.png", dpi=110)


if __name__ == "__main__":
    draw()
