# SHIM reporting.mistakes.commonest -> reporting.notes.describe_confusion (the whole file)
from fitgap.reporting.notes import describe_confusion as commonest  # noqa: F401
