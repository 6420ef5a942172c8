"""Operations on arrays in host memory. They see links, never sockets."""
