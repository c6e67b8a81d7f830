"""Validates responses against CDS Hooks, docs/specification/current.md of github.com/cds-hooks/docs.

Each table gives a section's fields with their types, and which of them it marks REQUIRED.
"""

SERVICE = {"hook": str, "title": str, "description": str, "id": str, "prefetch": dict}, {"hook", "description", "id"}
RESPONSE = {"cards": list, "systemActions": list}, {"cards"}
SOURCE = {"label": str, "url": str, "icon": str, "topic": dict}, {"label"}
CARD = (
    {"uuid": str, "summary": str, "detail": str, "indicator": str, "source": dict}
    | {"suggestions": list, "selectionBehavior": str, "overrideReasons": list, "links": list},
    {"summary", "indicator", "source"},
)


def _assert_fields(value, table):
    types, required = table
    assert required <= value.keys() <= types.keys()
    for name, field in value.items():
        assert isinstance(field, types[name]), name
        assert field or name == "cards", f'{name}: "JSON elements SHALL NOT be null" or empty'


def assert_discovery(response):
    assert response.keys() == {"services"}
    for service in response["services"]:
        _assert_fields(service, SERVICE)
        assert all(isinstance(query, str) for query in service.get("prefetch", {}).values())


def assert_cards(response):
    _assert_fields(response, RESPONSE)
    for card in response["cards"]:
        _assert_fields(card, CARD)
        _assert_fields(card["source"], SOURCE)
        assert len(card["summary"]) < 140
        assert card["indicator"] in ("info", "warning", "critical")
