"""What layouts and programs share: ranks that hold one model between them, not a copy each."""
