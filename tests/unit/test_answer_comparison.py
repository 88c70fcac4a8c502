import pytest

from suffice_engine.answers.boxed_math import BOXED_MATH


@pytest.mark.parametrize(
    ("baseline", "candidate", "is_same"),
    [
        ("So \\boxed{1,200}.", "It is \\boxed{1200.0}", True),
        ("\\boxed{145}", "14 × 12 = 168.\nShe sold **145** of 168 rolls.", True),
        ("\n**145**<|im_end|>", "145", True),
        ("145", "146", False),
        ("\\boxed{145}", "\\boxed{168}", False),
        ("\\boxed{145}", "I cannot tell.", False),
        ("\\boxed{36}", "12 × 3 = 36. The answer is 36 people, in 3 groups.", True),
        ("\\boxed{36}", "The answer is 26, not 36.", False),
        ("\\boxed{88}", "54 + 34 = 88.\nThat seems correct.\n<|im_end|>", True),
        ("\\boxed{\\sqrt{51}}", "\\boxed{DE = \\sqrt{51}}", True),
        ("\\boxed{x = 3}", "\\boxed{y = 3}", False),
        ("\\boxed{620 \\, \\text{arcseconds}}", "\\boxed{620}", True),
        ("\\boxed{5 \\text{ m}}", "\\boxed{5 \\text{ km}}", False),
        ("\\boxed{5 \\text{ million}}", "\\boxed{5}", False),
        ("\\boxed{52_8}", "\\boxed{52}", True),
        ("\\boxed{52_8}", "\\boxed{52_6}", False),
        ("Dear Ann, thank you.", "Hello Ann.", None),
        ("```python\nprint(1)\n```\nIt prints 1", "It prints 2", None),
        ("Yes, within 14 days.", "No, not after 14 days.", None),
        ("Yes, within **14** days.", "No, not after **14** days.", None),
        ('{"city": "Oslo", "days": 3}', '{"city": "Rome", "days": 3}', None),
    ],
)
def test_compare_responses(baseline, candidate, is_same):
    assert BOXED_MATH.compare_responses(baseline, candidate) is is_same
