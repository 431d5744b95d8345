import pytest

from tests.system.soak.campaign import FAULTS, Campaign

pytestmark = pytest.mark.processes


@pytest.mark.slow
async def test_every_guarantee_holds_through_a_short_campaign():
    campaign = Campaign(600, seed=1)
    assert await campaign.run() == []
    assert all(campaign.tally[fault] for fault in FAULTS)
    assert campaign.tally["jobs completed"] > 300
