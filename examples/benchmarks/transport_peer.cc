// The peer of transport.py: case 2 of AAPM Report 195 at 56.4 keV, in Geant4 on one thread.
//
// Each line of input is a number of photons. The answer is a line that starts with "ran", then their seconds
// and the keV of scatter that an emitted photon brings to the plane. To match dpt, the slab stands in a vacuum,
// the beam is flat, and electrons are not followed. Geant4 tracks one box here, and no voxels.

#include <chrono>
#include <iostream>
#include <map>

#include <G4Box.hh>
#include <G4EmLivermorePhysics.hh>
#include <G4EmParameters.hh>
#include <G4Gamma.hh>
#include <G4LogicalVolume.hh>
#include <G4NistManager.hh>
#include <G4PVPlacement.hh>
#include <G4ParticleGun.hh>
#include <G4RunManager.hh>
#include <G4SystemOfUnits.hh>
#include <G4UserStackingAction.hh>
#include <G4UserTrackingAction.hh>
#include <G4VModularPhysicsList.hh>
#include <G4VUserDetectorConstruction.hh>
#include <G4VUserPrimaryGeneratorAction.hh>
#include <Randomize.hh>

constexpr double HALF_SIDE = 195 * mm, PLANE = 1800 * mm;

// The world's far face is the plane that scores.
struct Slab : G4VUserDetectorConstruction {
    G4VPhysicalVolume* Construct() override {
        const std::map<std::string, double> percent{{"H", 10.5}, {"C", 25.6}, {"N", 2.7},  {"O", 60.2}, {"Na", 0.1},
                                                    {"P", 0.2},  {"S", 0.3},  {"Cl", 0.2}, {"K", 0.2}};
        G4NistManager* nist = G4NistManager::Instance();
        auto tissue = new G4Material("tissue", 1.03 * g / cm3, int(percent.size()));
        for (const auto& [symbol, share] : percent) tissue->AddElement(nist->FindOrBuildElement(symbol), share / 100);
        auto room = new G4Box("world", 2 * HALF_SIDE, 2 * HALF_SIDE, PLANE);
        auto world = new G4LogicalVolume(room, nist->FindOrBuildMaterial("G4_Galactic"), "world");
        auto slab = new G4LogicalVolume(new G4Box("slab", HALF_SIDE, HALF_SIDE, 100 * mm), tissue, "slab");
        new G4PVPlacement(nullptr, {0, 0, 1650 * mm}, slab, "slab", world, false, 0);
        return new G4PVPlacement(nullptr, {}, world, "world", nullptr, false, 0);
    }
};

struct Livermore : G4VModularPhysicsList {
    Livermore() {
        RegisterPhysics(new G4EmLivermorePhysics(0));
        // dpt has no fluorescence, so Geant4 is spared its cost.
        G4EmParameters::Instance()->SetFluo(false);
        G4EmParameters::Instance()->SetVerbose(0);
    }
};

struct FlatBeam : G4VUserPrimaryGeneratorAction {
    G4ParticleGun gun{G4Gamma::Gamma()};

    void GeneratePrimaries(G4Event* event) override {
        const auto across = [] { return HALF_SIDE * (2 * G4UniformRand() - 1); };
        gun.SetParticleEnergy(56.4 * keV);
        gun.SetParticleMomentumDirection(G4ThreeVector(across(), across(), PLANE).unit());
        gun.GeneratePrimaryVertex(event);
    }
};

struct NoSecondaries : G4UserStackingAction {
    G4ClassificationOfNewTrack ClassifyNewTrack(const G4Track* track) override {
        return track->GetParentID() == 0 ? fUrgent : fKill;
    }
};

// Scoring once a track costs Geant4 less than an action at every step.
struct Score : G4UserTrackingAction {
    double scatter = 0;

    void PostUserTrackingAction(const G4Track* track) override {
        const G4ThreeVector& end = track->GetPosition();
        const bool arrives = end.z() > PLANE - 1 * um && std::max(std::abs(end.x()), std::abs(end.y())) < HALF_SIDE;
        if (arrives && track->GetMomentumDirection() != track->GetVertexMomentumDirection())
            scatter += track->GetKineticEnergy();
    }
};

int main() {
    auto manager = new G4RunManager;
    manager->SetUserInitialization(new Slab);
    manager->SetUserInitialization(new Livermore);
    auto score = new Score;
    manager->SetUserAction(new FlatBeam);
    manager->SetUserAction(new NoSecondaries);
    manager->SetUserAction(score);
    manager->Initialize();
    manager->BeamOn(0);
    for (int photons; std::cin >> photons; score->scatter = 0) {
        const auto start = std::chrono::steady_clock::now();
        manager->BeamOn(photons);
        const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
        std::cout << "ran " << taken.count() << ' ' << score->scatter / keV / photons << std::endl;
    }
    delete manager;
}
