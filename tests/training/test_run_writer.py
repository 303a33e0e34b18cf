"""Opening a folder on several hosts, and the thread that keeps `model/` fresh."""

import threading
from functools import partial

import pytest

from jaxtrain import UserError
from jaxtrain.run_dir import writer


def test_the_other_hosts_hear_why_the_main_one_could_not_open_a_folder(monkeypatch):
    sent = []
    monkeypatch.setattr(writer, "from_main", sent.append)
    with pytest.raises(UserError, match="It is locked"), writer.opened_by_main():
        raise UserError("It is locked.")
    assert sent == [["It is locked.", True]]
    monkeypatch.setattr(writer, "from_main", lambda _: sent[0])
    with pytest.raises(UserError, match="open the run: It is locked"), writer.opened_by_main():
        pass


@pytest.mark.parametrize(("write_last", "expected"), [(False, [1]), (True, [1, 3])])
def test_only_the_newest_offer_outlasts_a_rest(monkeypatch, write_last, expected):
    monkeypatch.setattr(writer, "_REST_PER_SECOND_OF_WRITING", 1e8)
    models, written, begun = writer.ModelWriter(), [], threading.Event()

    def write(number):
        written.append(number)
        begun.set()

    models.offer(partial(write, 1))
    assert begun.wait(60)
    for number in (2, 3):
        models.offer(partial(write, number))
    models.close(write_last=write_last)
    models.close(write_last=True)
    assert written == expected


def test_a_failed_write_is_a_warning_and_a_later_one_is_still_made(monkeypatch, caplog):
    monkeypatch.setattr(writer, "_REST_PER_SECOND_OF_WRITING", 0)
    models, failed, written = writer.ModelWriter(), threading.Event(), threading.Event()

    def fail():
        failed.set()
        raise OSError("no room")

    models.offer(fail)
    assert failed.wait(60)
    models.offer(written.set)
    assert written.wait(60)
    models.close()
    assert "no room" in caplog.text
