import user


class BackendError(Exception):
    pass


class UserSecretsClient:
    def get_secret(self, label):
        if not user.is_on_kaggle() or label not in user.setting("secrets", {}):
            raise BackendError("Unexpected response from the service.")
        return user.setting("secrets")[label]
