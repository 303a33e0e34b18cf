import user


class SecretNotFoundError(Exception):
    pass


class NotebookAccessError(Exception):
    pass


def get(name):
    if user.is_on_kaggle():
        raise TimeoutError("Secrets can only be fetched when running from the Colab UI.")
    if name in user.setting("withheld", []):
        raise NotebookAccessError(name)
    if name not in user.setting("secrets", {}):
        raise SecretNotFoundError(name)
    return user.setting("secrets")[name]
