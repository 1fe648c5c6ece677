"""Operations on boxes and regions, with their kernels."""
