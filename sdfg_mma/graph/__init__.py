"""Reading and editing DaCe graphs: whatever knows no product."""
