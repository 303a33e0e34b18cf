"""What the user of a stand-in machine has and does, and a log of what they were asked."""

import json
import logging
import os
import signal
import time
from pathlib import Path


def setting(name, default=None):
    return json.loads(os.environ["STAND_IN"]).get(name, default)


def log(event):
    with Path(setting("log")).open("a") as file:
        print(event, file=file)


def is_on_kaggle():
    return "KAGGLE_KERNEL_RUN_TYPE" in os.environ


def press_stop():
    os.kill(os.getpid(), signal.SIGINT)


def wait_nine_hours():
    clock = time.monotonic
    time.monotonic = lambda: clock() + 9 * 3600


def after_an_epoch(action):
    def act(record):
        if "validation" in record.getMessage():
            logger.removeFilter(act)
            action()
        return True

    logger = logging.getLogger("jaxtrain.reporting.progress")
    logger.addFilter(act)
