"""Random stories of what users do to a run, its mirror and its copy on Drive.

After each command no trained model has been lost, a refused one has changed nothing, and what
loads is one whole version. `JAXTRAIN_TEST_STORIES=100:200` plays those seeds instead of the usual.
"""

import os

import pytest

pytest.register_assert_rewrite("tests.checkpoints.stories")

from tests.checkpoints.stories import World, random_story  # noqa: E402

SEEDS = range(*map(int, os.environ.get("JAXTRAIN_TEST_STORIES", "0:12").split(":")))
QUICK = 2


@pytest.fixture
def play(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Drawing the charts is most of a tiny run's time.
    monkeypatch.setattr(
        "jaxtrain.run_dir.writer.write_report", lambda _, out: out.write_text("page")
    )
    # No thread may wake by the clock, in the middle of another command.
    monkeypatch.setattr("jaxtrain.run_dir.writer._REST_PER_SECOND_OF_WRITING", 0)
    monkeypatch.setattr("jaxtrain.checkpoints.mirror._FIRST_RETRY_SECONDS", 3600)
    monkeypatch.setattr("jaxtrain.checkpoints.mirror._FINAL_PAUSES_SECONDS", (0,))
    world = World(monkeypatch)

    def play(story, title):
        try:
            world.play(story)
            world.check_earlier_handles()
        except Exception as error:
            error.add_note("\n".join([title, *world.log]))
            raise

    return play


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= QUICK)) for seed in SEEDS]
)
def test_a_random_story(play, seed, monkeypatch):
    if seed % 8 > 3:  # Otherwise Drive gets nothing more until a command ends.
        monkeypatch.setattr("jaxtrain.checkpoints.drive.DELAY_SECONDS", -1)
    play(random_story(seed), f"The story of seed {seed}:")
