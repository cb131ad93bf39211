// A stand-in for libnvrtc. It compiles the kernels' real source with g++ and the twin's header, by
// the command in STAND_IN_COMPILE.

#include <nvrtc.h>
#include <unistd.h>

#include <cstring>
#include <fstream>

#include "shared.h"

struct _nvrtcProgram {
    std::string source;
    std::string library;
};

nvrtcResult nvrtcVersion(int* major, int* minor) {
    // A cache must not mistake one planted bug or sanitizer for another.
    *major = 13;
    *minor =
        std::hash<std::string>()(setting("STAND_IN_PLANT") + setting("STAND_IN_COMPILE")) % 1000000;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char*, int headers,
                               const char* const*, const char* const* names) {
    *program = new _nvrtcProgram{source};
    return headers == 1 && !strcmp(names[0], "ptx.cuh") ? NVRTC_SUCCESS : NVRTC_ERROR_INVALID_INPUT;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int, const char* const*) {
    std::string plant = setting("STAND_IN_PLANT");
    std::string command = setting("STAND_IN_COMPILE");
    size_t arrow = plant.find("=>");
    size_t position = program->source.find(plant.substr(0, arrow));
    if (arrow != plant.npos && position != plant.npos) {
        program->source.replace(position, arrow, plant.substr(arrow + 2));
    }
    trace("compile");
    program->library = setting("STAND_IN_FOLDER") + "/" +
                       std::to_string(std::hash<std::string>()(command + program->source)) + ".so";
    if (access(program->library.c_str(), F_OK) == 0) {
        return NVRTC_SUCCESS;
    }
    std::string temporary = program->library + "." + std::to_string(gettid());
    std::ofstream(temporary + ".cpp") << program->source;
    int status =
        system(("env -u LD_PRELOAD " + command + " '" + temporary + ".cpp' -o '" + temporary + "'")
                   .c_str());
    return status == 0 && rename(temporary.c_str(), program->library.c_str()) == 0
               ? NVRTC_SUCCESS
               : NVRTC_ERROR_COMPILATION;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram, size_t* size) {
    *size = 1;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram, char* log) {
    *log = 0;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
    *size = program->library.size() + 1;
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* code) {
    strcpy(code, program->library.c_str());
    return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
    delete *program;
    return NVRTC_SUCCESS;
}
