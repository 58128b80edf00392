# SHIM fitgap.analysis.more_data -> Evidence.learning_curve, Evidence.forecasts (the whole file)
from fitgap.analysis.evidence import Evidence, Forecast, SettingStats, forecast_errors


def learning_curve(evidence: Evidence) -> list[SettingStats]:
    return evidence.learning_curve


def ahead(curve: list[SettingStats]) -> list[Forecast]:
    return forecast_errors([s.train_images for s in curve], [s.validation for s in curve])
