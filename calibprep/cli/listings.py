"""`calibprep presets` and `calibprep targets`."""

from calibprep.cli import terminal


def presets() -> int:
    """List the presets, and what each does.

    Give one to build, validate or report:

    \b
     calibprep build photos/ -o calib --preset yolox --size 416
    """
    from calibprep.recipes.description import canvas_in_words, values_in_words
    from calibprep.recipes.presets import PRESETS
    from calibprep.recipes.recipe import Recipe

    for name, row in PRESETS.items():
        terminal.say(f"{name}: {row.about}")
        if row.fields:
            recipe = Recipe.preset(name)
            terminal.say(f"  {canvas_in_words(recipe)}", f"  {values_in_words(recipe)}")
        if row.aliases:
            terminal.say(f"  also called {', '.join(row.aliases)}")
    terminal.say("", "--size gives any of them another size.")
    terminal.say("opencv-linear is known to equal OpenCV on x86-64 only.")
    return 0


def targets() -> int:
    """List the tools that `build --for` writes for.

    After the build, it prints the command for that tool:

    \b
     calibprep build photos/ -o calib --preset yolov8 --for rknn
    """
    from calibprep.targets import table

    for name, row in table.TARGETS.items():
        facts = [
            f"one {row.format} file" if row.per_file == "all" else f"{row.format} files",
            row.archive and "in a zip archive",
            row.layout and row.layout.upper(),
            "pixels, which the tool normalises"
            if row.normalises == "tool"
            else "normalised values",
            row.lines and f"a list of {'absolute paths' if row.lines == 'absolute' else row.lines}",
            row.advised and f"{row.advised:,} images or more",
        ]
        terminal.say(f"{name}: {row.about}", f"  {'; '.join(str(fact) for fact in facts if fact)}")
    return 0
