"""`calibprep presets` and `calibprep targets`."""

from calibprep.cli import terminal


def presets() -> None:
    """List the presets, and what each does.

    \b
      calibprep build photos/ -o calib --preset yolox --size 416
    """
    from calibprep.recipes.description import canvas_in_words, values_in_words
    from calibprep.recipes.presets import PRESETS
    from calibprep.recipes.recipe import Recipe

    for name, row in PRESETS.items():
        recipe = Recipe.preset(name, **({} if row.fields else {"width": 1, "height": 1}))
        canvas = canvas_in_words(recipe).replace(" 1x1", " --size")
        terminal.say(f"{name}: {row.about}", f"  {canvas}", f"  {values_in_words(recipe)}")
        if row.aliases:
            terminal.say(f"  also called {', '.join(row.aliases)}")
    terminal.say("", "--size gives any of them another size.")
    terminal.say("opencv-linear is known to equal OpenCV on x86-64 only.")


def targets() -> None:
    """List the tools that `build --for` writes for.

    \b
      calibprep build photos/ -o calib --preset yolov8 --for rknn
    """
    from calibprep.targets.table import TARGETS

    for name, row in TARGETS.items():
        facts = [
            f"one {row.format} file" if row.per_file == "all" else f"{row.format} files",
            row.layout and row.layout.upper(),
            "pixels, which the tool normalises" if row.normalises == "tool" else "finished values",
            row.lines and f"a list of {'absolute paths' if row.lines == 'absolute' else row.lines}",
            row.advised and f"{row.advised:,} images or more",
        ]
        terminal.say(f"{name}: {row.about}", f"  {'; '.join(str(fact) for fact in facts if fact)}")
