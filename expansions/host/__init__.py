"""What runs around the launches: checks, the choice of a variant, workspace and copies."""
