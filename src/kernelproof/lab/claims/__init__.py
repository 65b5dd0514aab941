"""The published claims, what was found about each, and the scorecard."""
