import uuid


def random_uuid() -> str:
    """A request id that no other request has."""
    return uuid.uuid4().hex
