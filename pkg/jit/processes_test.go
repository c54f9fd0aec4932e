package jit_test

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"moego/pkg/jit"
	"moego/pkg/jit/jittest"
)

const roleVariable = "JIT_TEST_ROLE"

var shared = program("*out = 16;")

// The test binary is also the program that the tests below start. Each role prints a cubin.
var roles = map[string]func() ([]byte, error){
	"user": func() ([]byte, error) { return shared.Cubin(jit.Hopper) },
	"victim": func() ([]byte, error) { //nolint:unparam // the map fixes the signature
		for {
			if _, _, err := shared.Compile(jit.Hopper); err != nil {
				return nil, err
			}
		}
	},
	"finds the compiler late": func() ([]byte, error) {
		path := os.Getenv("MOEGO_NVRTC")
		_ = os.Setenv("MOEGO_NVRTC", path+".missing")
		_, err := shared.Cubin(jit.Hopper)
		fmt.Println(err)
		_ = os.Setenv("MOEGO_NVRTC", path)
		return shared.Cubin(jit.Hopper)
	},
}

func TestMain(m *testing.M) {
	role := roles[os.Getenv(roleVariable)]
	if role == nil {
		os.Exit(m.Run())
	}
	fmt.Println("ready")
	_, _ = io.ReadAll(os.Stdin)
	cubin, err := role()
	if err != nil {
		panic(err)
	}
	fmt.Printf("%s", cubin)
}

type child struct {
	*exec.Cmd
	gate   io.Closer // the child waits until this is closed
	output *bufio.Reader
}

func start(t *testing.T, binary, role string) child {
	t.Helper()
	command := exec.CommandContext(t.Context(), binary)
	command.Env, command.Stderr = append(os.Environ(), roleVariable+"="+role), os.Stderr
	gate, err := command.StdinPipe()
	require.NoError(t, err)
	pipe, err := command.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, command.Start())
	output := bufio.NewReader(pipe)
	_, err = output.ReadString('\n')
	require.NoError(t, err)
	return child{command, gate, output}
}

func (c child) result(t *testing.T) string {
	t.Helper()
	_ = c.gate.Close() // the test may have done so
	output, err := io.ReadAll(c.output)
	require.NoError(t, err)
	require.NoError(t, c.Wait())
	return string(output)
}

func TestSixteenProcessesShareAnEmptyCacheThoughOneIsKilled(t *testing.T) {
	jittest.NeedCompiler(t)
	t.Setenv("DG_JIT_CACHE_DIR", t.TempDir())
	want, _, err := shared.Compile(jit.Hopper)
	require.NoError(t, err)
	children := []child{start(t, os.Args[0], "victim")}
	for range 15 {
		children = append(children, start(t, os.Args[0], "user"))
	}
	for _, c := range children {
		require.NoError(t, c.gate.Close())
	}
	time.Sleep(100 * time.Millisecond)
	require.NoError(t, children[0].Process.Kill())
	require.ErrorContains(t, children[0].Wait(), "killed")
	for _, c := range children[1:] {
		assert.Equal(t, string(want), c.result(t))
	}
	assert.Len(t, cachedFiles(t), 1)
}

func TestAMovedInstallFindsItsKernels(t *testing.T) {
	jittest.NeedCompiler(t)
	t.Setenv("DG_JIT_CACHE_DIR", t.TempDir())
	require.NoError(t, shared.Publish([]byte("planted")))
	moved, compiler := t.TempDir(), os.Getenv("MOEGO_NVRTC")
	binary, err := os.ReadFile(os.Args[0])
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(moved, "binary"), binary, 0o700))
	require.NoError(t, os.Symlink(filepath.Dir(compiler), filepath.Join(moved, "lib")))
	require.NoError(t, os.Rename(os.Getenv("DG_JIT_CACHE_DIR"), filepath.Join(moved, "cache")))
	t.Setenv("MOEGO_NVRTC", filepath.Join(moved, "lib", filepath.Base(compiler)))
	t.Setenv("DG_JIT_CACHE_DIR", filepath.Join(moved, "cache"))
	t.Chdir(moved)
	assert.Equal(t, "planted", start(t, "./binary", "user").result(t))
}

func TestAMissingCompilerSaysHowToGetOneAndTheNextCallWorks(t *testing.T) {
	jittest.NeedCompiler(t)
	t.Setenv("DG_JIT_CACHE_DIR", t.TempDir())
	assert.Regexp(t, `^NVRTC was not found \(.*\.missing.*\): install a CUDA build of PyTorch.*MOEGO_NVRTC.*\n\x7fELF`,
		start(t, os.Args[0], "finds the compiler late").result(t))
}
