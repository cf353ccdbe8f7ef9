"""With this folder on its path, vLLM runs on the fake platform."""


def select():
    return "fake_platform.FakePlatform"
