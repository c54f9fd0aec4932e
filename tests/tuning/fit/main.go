// Fit adjusts the planner's cost model to the times that sweep.py measured, and prints the new coefficients.
//
//	go run ./tests/tuning/fit times.json
package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"log"
	"math"
	"os"
	"reflect"
	"slices"

	"moego/pkg/gemm"
)

const (
	sweptSMs     = 132
	regretWeight = 0.2 // settles coefficients that the times alone leave loose, but that decide between close tiles
)

type timing struct {
	Tile gemm.Tile
	Us   float64
}

type problem struct {
	gemm.Workload
	M        int
	Sizes    []int // each group's rows
	AssumedM int   // if the planner cannot know M
	Times    []timing
}

// score adds up the squared error of the logarithms, which counts most for the tiles that are nearly the best, and a
// little of the regret. That is how much slower than the best measured tile the model's choice is, for each problem.
func score(model *gemm.CostModel, problems []problem) (loss float64, regrets []float64) {
	for _, p := range problems {
		best, chosen, lowest := math.Inf(1), 0.0, math.Inf(1)
		for _, measured := range p.Times {
			best = min(best, measured.Us)
		}
		var weights, sum, sumOfSquares float64
		for _, measured := range p.Times {
			kernel, _ := gemm.KernelFor(measured.Tile, p.Workload)
			predicted := model.TimeOfSizes(kernel, p.Workload, p.M, p.Sizes) / 1e3
			if assumed := model.Cost(kernel, p.Workload, cmp.Or(p.AssumedM, p.M)); assumed < lowest {
				lowest, chosen = assumed, measured.Us
			}
			weight, miss := math.Pow(best/measured.Us, 4), math.Log(max(predicted, 1e-3)/measured.Us)
			weights, sum, sumOfSquares = weights+weight, sum+weight*miss, sumOfSquares+weight*miss*miss
		}
		// A miss that all of a problem's tiles share does not change the choice, so it counts for little.
		loss += sumOfSquares/weights - 0.9*(sum/weights)*(sum/weights)
		loss += regretWeight * math.Log(chosen/best)
		regrets = append(regrets, chosen/best)
	}
	return loss, regrets
}

func fit(model *gemm.CostModel, problems []problem) {
	coefficients := reflect.ValueOf(model).Elem()
	best, _ := score(model, problems)
	for step := 1.3; step > 1.005; {
		improved := false
		for i := range coefficients.NumField() {
			for _, factor := range []float64{step, 1 / step} {
				before := coefficients.Field(i).Float()
				coefficients.Field(i).SetFloat(before * factor)
				if loss, _ := score(model, problems); loss < best*0.9999 {
					best, improved = loss, true
				} else {
					coefficients.Field(i).SetFloat(before)
				}
			}
		}
		if !improved {
			step = math.Sqrt(step)
		}
	}
}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: fit times.json")
	}
	text, err := os.ReadFile(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	var problems []problem
	if err := json.Unmarshal(text, &problems); err != nil {
		log.Fatal(err)
	}
	for i := range problems {
		p := &problems[i]
		p.Limits.SMs = sweptSMs
		p.Times = slices.DeleteFunc(p.Times, func(t timing) bool { return !slices.Contains(p.Tiles(), t.Tile) })
	}
	model := gemm.H100
	fit(&model, problems)
	_, regrets := score(&model, problems)
	logSum := 0.0
	for i, regret := range regrets {
		logSum += math.Log(regret)
		if regret > 1.07 {
			fmt.Printf("%.2fx the best: M %d of %v\n", regret, problems[i].M, problems[i].Workload)
		}
	}
	fmt.Printf("geometric mean %.3fx the best measured tile\n", math.Exp(logSum/float64(len(regrets))))
	coefficients := reflect.ValueOf(model)
	for i := range coefficients.NumField() {
		fmt.Printf("%s: %.3g, ", coefficients.Type().Field(i).Name, coefficients.Field(i).Float())
	}
	fmt.Println()
}
