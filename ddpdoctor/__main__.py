"""The `ddpdoctor` program."""

import gc


def main() -> None:
    gc.set_threshold(100_000)  # loading the commands makes many objects, and no garbage
    from ddpdoctor.cli import app

    app.main()


if __name__ == "__main__":
    main()
