"""What runs in place of a site's steps."""
