# Runs after each project() of llama.cpp. The tests spend their time in ggml, and the compiler in the rest.
if(PROJECT_NAME STREQUAL "ggml")
    add_compile_options(-O3)
else()
    add_compile_options(-O0)
endif()
