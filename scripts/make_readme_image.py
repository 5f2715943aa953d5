"""Draw the README's picture from the bundled, simulated examples."""

import io
from pathlib import Path

from PIL import Image

import latentsurvey as ls

PATH = Path(__file__).parents[1] / "docs/images/examples.png"


def main() -> None:
    items = [ls.Binary("Q1..Q19"), ls.Continuous("Q20", random_effects="interviewer")]
    knowledge = ls.ItemResponse(items, anchor="Q20").fit(ls.example("sophistication"))
    model = ls.LatentClass("A..C", classes=["No", "Yes"], groups="year", measurement="separate")
    drug_use = model.fit(ls.example("marijuana"), counts="count")
    figures = {
        "What twenty questions on politics measure (simulated data)": knowledge.plot.information(),
        "How often three questions on drug use err, with 95% intervals (simulated data)": drug_use.plot.error_rates(),
    }
    whole = Image.new("RGB", (900, 520))
    for place, (title, figure) in enumerate(figures.items()):
        figure.suptitle(title)
        figure.set_size_inches(9, 2.6)
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=100)
        whole.paste(Image.open(buffer), (0, 260 * place))
    whole.quantize(256, dither=Image.Dither.NONE).save(PATH, optimize=True)


if __name__ == "__main__":
    main()
