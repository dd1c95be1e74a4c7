"""Image files, and how a checkpoint's processor turns one into views and tokens."""
