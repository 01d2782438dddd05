from tests.launch.conftest import fork_server, forked  # noqa: F401
