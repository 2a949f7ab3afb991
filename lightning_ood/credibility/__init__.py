"""The CREDS credibility score."""

from lightning_ood.credibility.profile import CredibilityProfile
from lightning_ood.credibility.result import CredibilityResult

__all__ = ["CredibilityProfile", "CredibilityResult"]
