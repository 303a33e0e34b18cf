import json
import os


class SecretNotFoundError(Exception):
    pass


def get(name):
    secrets = json.loads(os.environ["STAND_IN_SECRETS"])
    if name not in secrets:
        raise SecretNotFoundError(name)
    return secrets[name]
