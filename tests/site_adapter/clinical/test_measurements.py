import pytest

from site_adapter.clinical.measurements import find_analyte, find_conversion


@pytest.mark.parametrize(
    ("unit", "target"),
    [
        ("ng{DDU}/mL", "ng{FEU}/mL"),
        ("mg/L FEU", "ng/mL (DDU)"),
        ("{Log_copies}/mL", "{copies}/mL"),
        ("/mL", "{log10 copies}/mL"),
        ("{Log_IU}/mL", "[IU]/mL"),
        ("{Log_IU}/mL", "{Log_copies}/mL"),
        ("{Log_copies}/mL", "{Log_copies}/L"),  # which differ by a shift, and not by a factor
        ("{IU}/mL", "{copies}/mL"),
    ],
)
def test_different_basis_has_no_conversion(unit, target):
    assert find_conversion(unit, target, None) is None
    assert find_conversion(target, unit, None) is None


@pytest.mark.parametrize(
    ("unit", "target", "factor"),
    [
        ("{INR}", "1", 1),
        ("ratio", "{INR}", 1),
        ("{beats}/min", "1/min", 1),
        ("mg{FEU}/L", "ng{FEU}/mL", 1_000),
        ("ug FEU/mL", "ng{FEU}/mL", 1_000),
        ("ng/mL", "ng{FEU}/mL", 1),
        ("{Log_copies}/mL", "{log copies}/ml", 1),
        ("kilograms", "g", 1_000),
    ],
)
def test_compatible_annotation_is_accepted(unit, target, factor):
    assert find_conversion(unit, target, None)(1) == pytest.approx(factor)


@pytest.mark.parametrize(
    ("measured", "value", "unit", "analyte", "target", "expected"),
    [
        ("BUN", 14, "mg/dL", "urea", "mmol/L", 5),
        ("Urea Nitrogen", 14, "mg/dL", "urea", "mg/dL", 30),
        ("BUN", 5, "mmol/L", "urea", "mmol/L", 5),
        ("Harnstoff", 30, "mg/dL", "bun", "mg/dL", 14),
        ("urea", 30, "mg/dL", "urea", "mmol/L", 5),
        ("Ca", 1.2, "mmol/L", "ionized calcium", "mmol/L", 1.2),  # the mapping is trusted
    ],
)
def test_conversion_between_mass_bases(measured, value, unit, analyte, target, expected):
    conversion = find_conversion(unit, target, find_analyte(analyte), measured=find_analyte(measured))
    assert conversion(value) == pytest.approx(expected, rel=0.002)
