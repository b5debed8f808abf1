"""Whether a command continues the run that already has its name."""

from homespun.errors import InputError
from homespun.runs.folder import Identity, RunFolder
from homespun.settings.schema import ACTIONS, PACE, PLACEMENT, Settings

FREE = ("name", *PLACEMENT, *PACE, *ACTIONS)


def continued(
    folder: RunFolder, identity: Identity, given: Settings, settings: Settings, contents: dict[str, str]
) -> Settings:
    """The settings to go on with. A default that the run once resolved stands, even if a later release changes it."""
    stored = Settings().but(**identity.settings)
    spoken = (given.model_fields_set | set(identity.given)) - {*FREE, *contents}
    changes = [
        f"{key} was {getattr(stored, key)} and is now {getattr(settings, key)}"
        for key in Settings.model_fields
        if key in spoken and getattr(stored, key) != getattr(settings, key)
    ]
    # Inputs are compared by content, so they may move.
    changes += [f"the content of {key} has changed" for key in contents if contents[key] != identity.contents.get(key)]
    if changes:
        raise InputError(
            f"{folder.path} holds a different run: {'; '.join(changes)}. "
            "Undo that to resume it, give this one another --name, or pass --overwrite to move it aside."
        )
    return stored.but(**{key: getattr(settings, key) for key in (*FREE, *contents)})
