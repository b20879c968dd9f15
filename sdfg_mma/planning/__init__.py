"""Which tilings are legal for a product, what each costs, and which to take."""
