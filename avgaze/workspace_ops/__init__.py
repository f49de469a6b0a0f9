"""Operations that create or edit a workspace."""
