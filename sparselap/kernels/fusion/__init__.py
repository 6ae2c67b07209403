"""This layer grows row regions in a traced walk, and gives every region its kernel."""
