"""The test for conjugated data, which mirror the sky through the zenith."""


def mirror_message(name: str, conjugated: bool) -> str:
    cure = "drop --conjugate" if conjugated else "its data are conjugated, so add --conjugate"
    return f"{name} shows a mirrored sky, with the bright sources opposite their places: {cure}"
